// What was submitted.

import { send, settled } from "../../api.js";
import { h } from "../../dom.js";
import { failure } from "../../parts/states.js";
import { card, copyAndDownload } from "../../parts/widgets.js";
import { yamlLines } from "../../yaml.js";

async function load({ uid }) {
  const response = await send("GET", `jobs/${uid}/manifest`);
  const isCut = !response.headers.get("content-type").includes("json");
  return {
    isCut,
    lines: isCut ? [["", "", await response.text()]] : yamlLines(await response.json()),
  };
}

export const manifest = {
  id: "manifest",
  name: "Manifest",
  load: ({ job }) => settled(load(job)),
  view({ job }, { value, error }) {
    if (error) return h(".card", failure(error));
    const text = value.lines.map((parts) => `${parts.join("")}\n`).join("");
    const aside = value.isCut
      ? h("span.muted", "It was too large to keep whole; this is its beginning")
      : copyAndDownload(text, `${job.name}.yaml`);
    const line = ([indent, key, rest]) =>
      h("span.line", indent, key && h("span.key", key), `${rest}\n`);
    return card("As submitted", aside, h("pre.code", value.lines.map(line)));
  },
};
