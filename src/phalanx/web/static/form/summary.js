// What stands beside a form: the equal command line, the buttons and the preview.
import { Button, Facts, Note, html } from "../parts.js";
import { keysOfATarget } from "./sections.js";

export function Summary({ form: { fields, draft }, checks: { typed, shown, faults, preview }, action, onSend, onReset, missing }) {
  // A target's node group or shape may be at fault while the form has no field for it.
  const unseen = faults[""] ?? keysOfATarget(fields).map((key) => !draft[key] && faults[key]).find(Boolean);
  const instead = missing ?? (Object.keys(faults).length > 0 ? "Fix the marked fields." : "");
  return html`<aside class="card">
    <h2>The same from a terminal</h2>
    <pre aria-label="Command line" tabindex="0" class=${shown && !missing ? "" : "dim"}>${(!missing && shown?.cli) || instead}</pre>
    <${Note} text=${unseen} />
    <div class="bar end">
      ${onReset && html`<${Button} act=${onReset}>Start over<//>`}
      <${Button} key=${typed} disabled=${!onSend} act=${preview}>Preview<//>
      <${Button} key="send" kind="primary" disabled=${!onSend} act=${onSend}>${action}<//>
    </div>
    ${shown?.plan && html`<section aria-label="Preview">
      <h2>What will be submitted</h2>
      ${shown.warnings.map((warning) => html`<${Note} kind="warn" text=${warning} />`)}
      <${Facts} of=${shown.plan} />
      ${shown.script && html`<pre tabindex="0">${shown.script}</pre>`}
    </section>`}
  </aside>`;
}
