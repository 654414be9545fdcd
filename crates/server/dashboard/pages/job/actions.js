// Suspend, resume, delete and run again. Each is offered only to a viewer who may do it.

import { send } from "../../api.js";
import { h } from "../../dom.js";
import { ask, toast } from "../../parts/dialog.js";
import { isFinished } from "../../parts/jobs.js";
import { button } from "../../parts/widgets.js";
import { go, jobLink } from "../../route.js";

export function actions(job, kind, rights, refresh) {
  // The viewer's kinds may lack an external one that was first seen after they were read.
  if (!kind || kind.external) {
    return !job.deletedAt && h("p.muted", "Slipway only queues this. Change it with kubectl.");
  }
  const path = `jobs/${job.uid}`;
  const change = async (method, route, done) => {
    await send(method, route);
    toast(`${job.name} ${done}.`);
    refresh();
  };
  const suspend = () =>
    ask({
      title: `Suspend ${job.name}?`,
      body: h(
        "p",
        "Its pods stop, and work that they have not saved is lost. You can resume it later.",
      ),
      verb: "Suspend",
      act: () => change("POST", `${path}/suspend`, "is being suspended"),
    });
  const resume = () =>
    change("POST", `${path}/resume`, "is being resumed").catch((error) => toast(error.message));
  const remove = () =>
    ask({
      title: `Delete ${job.name}?`,
      body: h("p", "It is removed from Kubernetes, with its pods. Its history stays."),
      verb: "Delete",
      isDangerous: true,
      act: () => change("DELETE", path, "is being deleted"),
    });
  const canSuspend = !job.deletedAt && !isFinished(job) && kind.canSuspend && rights.suspend;
  return h(
    ".actions",
    canSuspend &&
      (job.phase === "Suspended"
        ? button("play", "Resume", resume)
        : button("pause", "Suspend", suspend)),
    rights.rerun && button("repeat", "Run again", () => askToRunAgain(job)),
    !job.deletedAt && rights.delete && button("trash", "Delete", remove),
  );
}

function askToRunAgain(job) {
  const name = h("input", {
    name: "name",
    placeholder: "Chosen for you if left empty",
    spellcheck: "false",
  });
  ask({
    title: `Run ${job.name} again?`,
    body: [
      h("p", `Its manifest is submitted to ${job.namespace} as a new ${job.kind}.`),
      h("label.field", "Name", name),
    ],
    verb: "Run again",
    async act(form) {
      const response = await send("POST", `jobs/${job.uid}/rerun`, { name: form.name.trim() });
      const { uid, name, warnings } = await response.json();
      toast([`${name} was submitted.`, ...warnings].join(" "));
      go(jobLink(uid));
    },
  });
}
