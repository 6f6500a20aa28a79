import { call } from "../api.js";
import { Button, Dialog, Empty, Icon, Pending, confirm, html, useAnswer, useState, useTitle } from "../parts.js";

const routeOf = (name) => `/secrets/${encodeURIComponent(name)}`;

export function NewSecret({ names, onSaved, onClose }) {
  const [name, setName] = useState("");
  async function save({ value }) {
    if (!/^[A-Za-z_][\w.-]*$/.test(name)) throw new Error('A name starts with a letter, and has letters, digits and "._-".');
    await call("PUT", routeOf(name), { value });
    onSaved(name);
  }
  return html`<${Dialog} title="New secret" action=${names.includes(name) ? "Replace secret" : "Save secret"} onSubmit=${save} onClose=${onClose}>
    <label>Name<input required autocomplete="off" placeholder="HF_TOKEN" onInput=${(event) => setName(event.target.value.trim())} /></label>
    <label>Value<textarea name="value" class="masked" rows="2" required autocomplete="off" spellcheck=${false}></textarea></label>
  <//>`;
}

export function Secrets() {
  useTitle("Secrets");
  const names = useAnswer("/secrets");
  const [isAdding, setIsAdding] = useState(false);
  async function remove(name) {
    if (!(await confirm({ title: `Delete ${name}?`, text: "Jobs that are queued or running keep their copy.", action: "Delete" }))) return;
    await call("DELETE", routeOf(name));
    names.again();
  }
  return html`
    <header><h1>Secrets</h1><${Button} icon="plus" kind="primary" act=${() => setIsAdding(true)}>New secret<//></header>
    <p class="byline">A job gets a secret as a variable. Its value is masked in logs, and never shown here again.</p>
    <${Pending} of=${names} />
    ${names.data && html`<div class="card flush">${names.data.length
      ? html`<table><tbody>${names.data.map((name) => html`<tr key=${name}>
          <td class="wide"><${Icon} name="lock" />${name}</td>
          <td class="actions"><${Button} icon="bin" kind="quiet" label="Delete ${name}" act=${() => remove(name)} /></td>
        </tr>`)}</tbody></table>`
      : html`<${Empty} icon="lock" title="No secrets yet"><p>Keep tokens and keys here, and out of your code.</p><//>`}</div>`}
    ${isAdding && html`<${NewSecret} names=${names.data ?? []} onSaved=${names.again} onClose=${() => setIsAdding(false)} />`}`;
}
