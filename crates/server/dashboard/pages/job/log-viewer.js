// One log. It follows its end, and holds still while the reader is anywhere else in it.

import { h } from "../../dom.js";
import { plainLog, replicaName } from "../../format.js";
import { empty } from "../../parts/states.js";
import { button, card, copyAndDownload, externalLink } from "../../parts/widgets.js";

const GAP = "Lines may be missing here";

/** The parameters that name a log, or the log of an attempt. */
export const logQuery = (of) => ({
  replica: replicaName(of),
  attempt: of.attempt ?? of.number,
  container: of.container,
});

const pane = () => document.querySelector(".log");
const isAtEnd = (element) => element.scrollHeight - element.scrollTop - element.clientHeight <= 8;

/** The log that was last drawn, and the URL that it was drawn for. */
let drawn = {};

/** The log that the reader has scrolled back in or selected from. A newer tail would shift it. */
export function heldLog() {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && pane()?.contains(selection.anchorNode);
  const isReading = pane() && (pane().isReadingBack || isSelected);
  return isReading && drawn.url === location.hash ? drawn.log : null;
}

export function viewer(log, controls, refresh) {
  const isHeld = log === heldLog() && log.live;
  drawn = { log, url: location.hash };
  const follow = () => {
    getSelection().removeAllRanges();
    pane().isReadingBack = false;
    refresh();
  };
  const source = isHeld
    ? "Paused while you read"
    : log.live
      ? "Live from the pod"
      : "Kept in history";
  const hasGap = log.cut || Boolean(log.head);
  const whole = [log.head?.replace(/\n?$/, "\n"), log.head && `[${GAP}]\n`, log.text].join("");
  const aside = [
    h("span.muted.fill", source),
    copyAndDownload(
      whole,
      `${log.pod}-${log.attempt}.log`,
      isHeld && button("play", "Follow", follow, "primary"),
      externalLink(log.url, "Whole log", "button"),
    ),
  ];
  const onscroll = ({ target }) => {
    const wasReadingBack = Boolean(target.isReadingBack);
    target.isReadingBack = !isAtEnd(target);
    if (log.live && wasReadingBack !== target.isReadingBack) refresh();
  };
  // After a gap, the lines' numbers are not known.
  const lines = (text, kind) =>
    plainLog(text).map((line) => h("span.line", { class: kind }, `${line}\n`));
  const text = () =>
    h(
      "pre.code.log",
      { key: Object.values(logQuery(log)).join("/"), tabindex: 0, onscroll },
      log.head && lines(log.head),
      hasGap && h("span.gap", log.head ? GAP : "The beginning is missing"),
      lines(log.text, hasGap && "unnumbered"),
    );
  return card(log.pod, aside, controls, whole ? text() : empty("code", "It has printed nothing"));
}

export function scrollLog() {
  if (pane() && !heldLog()) pane().scrollTop = pane().scrollHeight;
}
