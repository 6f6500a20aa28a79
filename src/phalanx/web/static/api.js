// Talking to the server. The token is kept for this origin alone, and leaves the address bar at once.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.token = given;
  history.replaceState(null, "", location.pathname + location.hash);
}

export const authorization = () => ({ Authorization: `Bearer ${localStorage.token ?? ""}` });

export function url(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== "" && value != null));
  return search.size ? `${path}?${search}` : path;
}

function refusal(status, answer) {
  if (status === 401) dispatchEvent(new Event("locked"));
  return Object.assign(new Error(answer?.error ?? `The dashboard failed (${status}). See its terminal.`), {
    status,
    fields: answer?.fields,
  });
}

const SILENT = "The dashboard does not answer. Is `phalanx ui` still running?";

export async function call(method, path, body, signal) {
  const headers = { ...authorization(), "Content-Type": "application/json" };
  const response = await fetch(`/api${path}`, { method, headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error(SILENT);
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok) throw refusal(response.status, answer);
  return answer;
}

export function upload(path, file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", `/api${path}`);
    request.setRequestHeader("Authorization", authorization().Authorization);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
    request.onload = () => (request.status === 200 ? resolve() : reject(refusal(request.status, request.response)));
    request.onerror = () => reject(new Error(`${file.name} could not be read or sent.`));
    request.send(file);
  });
}

export async function download(path) {
  // A browser shows no reason for a download that fails, so its start is tried here.
  const trial = new AbortController();
  const response = await fetch(`/api${path}`, { headers: authorization(), signal: trial.signal });
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  trial.abort();
  const ticket = await call("POST", url("/tickets", { url: `/api${path}` }));
  Object.assign(document.createElement("a"), { href: ticket.url, download: "" }).click();
}

export const socket = (path) => new WebSocket(`ws://${location.host}/api${path}`, ["phalanx", localStorage.token]);
