import { token } from "../api.js";
import { h } from "../dom.js";
import { brand } from "../shell.js";

export function signIn(errorMessage, done) {
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(event.target.elements.token.value);
    event.target.reset();
    done();
  };
  return h(
    "main.alone",
    { key: "sign-in" },
    h(
      "form.card.sign-in",
      { onsubmit },
      h(".brand", brand()),
      h("h1", "Sign in"),
      h("p.muted", "Use a Kubernetes token. You will see, and may change, what your roles allow."),
      h(
        "label.field",
        "Token",
        h("input", { name: "token", type: "password", required: true, autocomplete: "off" }),
      ),
      h("p.form-error", { role: "alert" }, errorMessage),
      h("button.button.primary", "Sign in"),
      h("small.muted", "It stays in this tab. To make one for a service account:"),
      h("code.command", "kubectl create token NAME -n NAMESPACE"),
    ),
  );
}
