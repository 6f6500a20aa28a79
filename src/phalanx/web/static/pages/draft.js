// The form's fields, to and from a job's keys.
const PLAIN = ["name", "on", "node_group", "partition", "shape", "gpus_per_node", "procs_per_node", "nodes", "image", "launcher", "setup", "command", "max_restarts", "more"];

export function draftOf(values) {
  const code = values.code ?? "none";
  const [, source = code === "none" ? code : "git", place] = code.match(/^(storage|run):(.*)/) ?? [];
  const [address, ...ref] = source === "git" ? code.split("#") : [];
  return {
    ...Object.fromEntries(PLAIN.map((key) => [key, `${values[key] ?? ""}`])),
    on: values.on ?? "local",
    source,
    place: place ?? address ?? "",
    ref: ref.join("#"),
    env: Object.entries(values.env ?? {}),
    secrets: (values.secrets ?? []).map((each) => (each.includes("=") ? each.split("=").reverse() : [each, ""])),
    mounts: (values.mounts ?? []).map((each) => each.match(/^(.*?):(\/[^:]*)(?::(ro|rw))?$/)).map(([, from, at, mode]) => [from, at, mode === "ro"]),
  };
}

// In the form's own words, where the server's would be about a flag's syntax.
export const isHalfAMount = (draft) => draft.mounts.some(([from, at]) => (from.trim() || at.trim()) && !(from.trim() && at.trim().startsWith("/")));

export function valuesOf(draft) {
  const [place, ref] = [draft.place.trim(), draft.ref.trim()];
  const filled = (rows) => rows.filter((row) => row[0].trim() || row[1].trim());
  const values = {
    ...Object.fromEntries(PLAIN.map((key) => [key, key === "more" ? draft.more : draft[key].trim()])),
    env: filled(draft.env).map(([name, value]) => `${name.trim()}=${value}`),
    secrets: filled(draft.secrets).map(([name, variable]) => (variable.trim() ? `${variable.trim()}=${name}` : name)),
    mounts: filled(draft.mounts).map(([from, at, readOnly]) => `${from.trim()}:${at.trim()}${readOnly ? ":ro" : ""}`),
  };
  const code = { none: "none", git: ref ? `${place}#${ref}` : place }[draft.source] ?? `${draft.source}:${place}`;
  return { ...Object.fromEntries(Object.entries(values).filter(([, value]) => value.length)), code };
}
