import { url } from "../api.js";
import { COLOURS, Chart, lossFirst } from "../chart.js";
import { number, setting, took } from "../format.js";
import { Pending, RunState, html, useAnswer, useState, useTitle } from "../parts.js";

function settingsOf({ spec, command, target, job }) {
  const variables = Object.entries(job.env).map(([name, value]) => [`$${name}`, value]);
  const others = Object.entries(spec).filter(([key]) => !["name", "on", "env", "command"].includes(key));
  return { command, target, ...Object.fromEntries([...others.map(([key, value]) => [key, setting(value)]), ...variables]) };
}

// Keyed by the list, since each run has hooks of its own.
export const Compare = ({ query }) => html`<${Comparison} key=${query.runs} ids=${(query.runs ?? "").split(",").slice(0, COLOURS.length).map(encodeURIComponent)} />`;

function Comparison({ ids }) {
  useTitle("Compare");
  const [range, setRange] = useState({});
  const answers = ids.map((id) => useAnswer(`/runs/${id}`, 4));
  const reports = ids.map((id) => useAnswer(url(`/runs/${id}/metrics`, range), 4, { keep: true }).data);
  const header = html`<header><h1>Compare</h1>${"start" in range && html`<button onClick=${() => setRange({})}>Zoom out</button>`}</header>`;
  const missing = answers.find((answer) => !answer.data);
  if (missing) return html`${header}<${Pending} of=${missing} />`;
  const runs = answers.map((answer) => answer.data);
  const settings = runs.map(settingsOf);
  const keys = [...new Set(settings.flatMap(Object.keys))];
  const differs = (key) => settings.some((each) => each[key] !== settings[0][key]);
  const names = lossFirst(new Set(reports.flatMap((each) => Object.keys(each?.metrics ?? {}))));
  const axis = [...new Set(reports.filter((each) => each?.ranks.length).map((each) => each.axis))].join(" or ");
  const lines = (name) => runs.flatMap((run, colour) => (reports[colour]?.metrics[name] ? [{ label: run.name, colour, ...reports[colour].metrics[name] }] : []));
  return html`${header}
    ${names.length ? html`<div class="charts">${names.map((name) => html`<${Chart} key=${name} title=${name} axis=${axis} lines=${lines(name)} onZoom=${setRange} />`)}</div>` : html`<p class="dim">These jobs have reported no metrics.</p>`}
    <div class="card flush"><table class="compared">
      <thead><tr><td></td>${runs.map((run, place) => html`<th><i class="swatch" style=${{ background: COLOURS[place] }}></i><a href="#/job/${run.id}">${run.name}</a></th>`)}</tr></thead>
      <tbody>
        <tr><th>state</th>${runs.map((run) => html`<td><${RunState} run=${run} /></td>`)}</tr>
        <tr><th>time</th>${runs.map((run) => html`<td>${took(run)}</td>`)}</tr>
        ${names.map((name) => html`<tr><th>last ${name}</th>${reports.map((each) => html`<td>${number(each?.metrics[name]?.last)}</td>`)}</tr>`)}
        ${keys.toSorted((a, b) => differs(b) - differs(a)).map((key) => html`<tr class=${differs(key) ? "differs" : ""}><th>${key}</th>${settings.map((each) => html`<td><code>${each[key] ?? "–"}</code></td>`)}</tr>`)}
      </tbody>
    </table></div>
    <p class="dim small">Settings that differ are marked, and come first.</p>`;
}
