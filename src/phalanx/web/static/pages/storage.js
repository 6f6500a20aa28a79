import { call, upload, url } from "../api.js";
import { Crumbs, Entries, nameOf } from "../browser.js";
import { Button, Dialog, Select, confirm, go, html, link, tell, useAnswer, useRef, useState, useTitle } from "../parts.js";

export function Storage({ query: { on = "local", path = "/" } }) {
  useTitle("Storage");
  const route = `/storage/${encodeURIComponent(on)}`;
  const listing = useAnswer(url(route, { path }));
  const targets = useAnswer("/targets").data ?? [{ name: on }];
  const [isNaming, setIsNaming] = useState(false);
  const [uploads, setUploads] = useState({});
  const chooser = useRef();
  const linkTo = (folder) => link("/storage", { on, path: folder });
  const inside = (name) => `${path.replace(/\/$/, "")}/${name}`;

  async function send(files) {
    for (const file of files) {
      const note = (share) => setUploads((old) => ({ ...old, [file.name]: share }));
      const put = (replace) => (note(0), upload(url(route, { path: inside(file.name), replace }), file, note));
      async function askToReplace(error) {
        if (error.status !== 409) throw error;
        if (await confirm({ title: `Replace ${file.name}?`, text: "This folder has one of that name.", action: "Replace" })) await put(true);
      }
      const isListed = listing.data?.entries.some((entry) => nameOf(entry) === file.name);
      await (isListed ? askToReplace({ status: 409 }) : put(false).catch(askToReplace)).catch((error) => tell(error.message));
      setUploads(({ [file.name]: _, ...others }) => others);
      listing.again();
    }
  }
  function drop(event) {
    event.preventDefault();
    send([...event.dataTransfer.files]);
  }
  async function makeFolder({ name }) {
    await call("POST", url(`${route}/folder`, { path: inside(name.trim()) }));
    listing.again();
  }
  return html`<div class="drop" onDragOver=${(event) => event.preventDefault()} onDrop=${drop}>
    <header>
      <h1>Storage</h1>
      <${Button} icon="folder" act=${() => setIsNaming(true)}>New folder<//>
      <${Button} icon="up" kind="primary" act=${() => chooser.current.click()}>Upload<//>
      <input type="file" multiple hidden ref=${chooser} onChange=${({ target }) => (send([...target.files]), (target.value = ""))} />
    </header>
    <div class="bar">
      <${Select} label="Target" value=${on} options=${targets.map((each) => each.name)} onPick=${(name) => go("/storage", { on: name })} />
      <${Crumbs} top="storage" path=${path} linkTo=${linkTo} />
    </div>
    ${Object.entries(uploads).map(([name, share]) => html`<p class="bar"><progress aria-label="Uploading ${name}" value=${share} />${name}<span class="dim">${share < 1 ? `${Math.floor(share * 100)}%` : `Storing on ${on}…`}</span></p>`)}
    <${Entries} route=${route} listing=${listing} linkTo=${linkTo} mayDelete hint="Drop files here, or upload them. A job can mount any folder." />
    ${isNaming && html`<${Dialog} title="New folder" action="Make folder" onSubmit=${makeFolder} onClose=${() => setIsNaming(false)}><label>Name<input name="name" required autocomplete="off" /></label><//>`}
  </div>`;
}
