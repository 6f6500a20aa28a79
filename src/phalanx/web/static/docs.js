import { authorization } from "./api.js";

window.SwaggerUIBundle({
  url: "/api/openapi.json",
  dom_id: "#routes",
  validatorUrl: null,
  showMutatedRequest: false,
  requestInterceptor: (request) => ({ ...request, headers: { ...request.headers, ...authorization() } }),
});
