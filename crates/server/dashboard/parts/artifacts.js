// Links to what work starts from and what it makes: code, images and other work.

import { send } from "../api.js";
import { h } from "../dom.js";
import { shortDigest } from "../format.js";
import { jobLink, linkTo } from "../route.js";
import { toast } from "./dialog.js";
import { icon } from "./icons.js";
import { save } from "./widgets.js";

/** Whether the text names an image, as no job's name can. */
export const isImage = (text) => /sha256:|\/.*:/.test(text);

export const digest = (text) => h("code", { title: text }, shortDigest(text));

export const imageLink = (image, namespace) =>
  h("a", { href: linkTo("lineage", { image, namespace }) }, digest(image));

export const workLink = ({ uid, kind, name }) =>
  uid ? h("a", { href: jobLink(uid) }, `${kind} ${name}`) : `${kind} ${name}`;

/** Nothing for a job that has no snapshot. A plain link could not carry the token. */
export function codeDownload({ uid, name, details }) {
  const onclick = () =>
    send("GET", `jobs/${uid}/code`)
      .then((response) => response.blob())
      .then((archive) => save(archive, `${name}.tar.gz`))
      .catch((error) => toast(error.message));
  const attributes = { type: "button", "aria-label": `Download the code of ${name}`, onclick };
  return details.code && h("button.link", attributes, digest(details.code), icon("download"));
}
