// Dialogs and toasts.

import { h } from "../dom.js";

/** Runs `act` with the form's fields. If that fails, the dialog stays and says why. */
export function ask({ title, body, verb, isDangerous, act }) {
  const errorLine = h("p.form-error", { role: "alert" });
  const confirm = verb && h("button.button", { class: isDangerous ? "danger" : "primary" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      errorLine.textContent = error.message;
      confirm.disabled = false;
    }
  };
  const cancel = h(
    "button.button",
    { type: "button", onclick: () => dialog.close() },
    verb ? "Cancel" : "Close",
  );
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", title), body, errorLine, h(".actions", cancel, confirm)),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export function toast(text) {
  const note = h(".toast", text);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), 6000);
}
