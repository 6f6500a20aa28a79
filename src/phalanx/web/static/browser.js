// A folder of a storage or of a run.
import { call, download, url } from "./api.js";
import { ago, counted, moment, size } from "./format.js";
import { Button, Empty, Icon, Pending, confirm, html } from "./parts.js";

const MOST_SHOWN = 2000;
export const nameOf = (entry) => entry.path.split("/").pop();

export function Crumbs({ top, path, linkTo }) {
  const names = path.split("/").filter(Boolean);
  return html`<nav class="crumbs" aria-label="Folder">
    <a href=${linkTo("/")}>${top}</a>
    ${names.map((name, place) => html`<span class="dim">/</span><a href=${linkTo(`/${names.slice(0, place + 1).join("/")}`)}>${name}</a>`)}
  </nav>`;
}

export function Entries({ route, listing, linkTo, mayDelete, hint }) {
  if (!listing.data || listing.error) return html`<${Pending} of=${listing} />`;
  const entries = listing.data.entries.toSorted((a, b) => (b.kind === "directory") - (a.kind === "directory"));
  async function remove(entry) {
    const text = `${entry.path} ${entry.kind === "directory" ? "and all that is in it " : ""}will be gone for good.`;
    if (!(await confirm({ title: `Delete ${nameOf(entry)}?`, text, action: "Delete" }))) return;
    await call("DELETE", url(route, { path: entry.path, recursive: true }));
    listing.again();
  }
  if (!entries.length) return html`<div class="card"><${Empty} icon="folder" title="Nothing here"><p>${hint}</p><//></div>`;
  return html`<div class="card flush"><table>
    <thead><tr><th class="wide">Name</th><th class="right">Size</th><th>Modified</th><th><span class="unseen">Actions</span></th></tr></thead>
    <tbody>${entries.slice(0, MOST_SHOWN).map((entry) => html`<tr key=${entry.path}>
      <td class="wide"><${Icon} name=${entry.kind === "directory" ? "folder" : entry.kind} />
        ${entry.kind === "directory" ? html`<a href=${linkTo(entry.path)}>${nameOf(entry)}</a>` : nameOf(entry)}</td>
      <td class="right dim">${entry.kind === "file" && size(entry.size)}</td>
      <td class="dim" title=${entry.modified && moment(entry.modified)}>${entry.modified && ago(entry.modified)}</td>
      <td class="right actions">
        ${entry.kind !== "link" && html`<${Button} icon="down" kind="quiet" label="Download ${nameOf(entry)}" act=${() => download(url(`${route}/download`, { path: entry.path }))} />`}
        ${mayDelete && html`<${Button} icon="bin" kind="quiet" label="Delete ${nameOf(entry)}" act=${() => remove(entry)} />`}
      </td>
    </tr>`)}</tbody>
  </table></div>
  <p class="dim small">${entries.length > MOST_SHOWN && `The first ${MOST_SHOWN} of `}${counted(entries.length, "item")} under ${listing.data.root}</p>`;
}
