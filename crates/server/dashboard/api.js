// Calls to the server, and the token that they carry.

import { queryString } from "./route.js";

const TOKEN = "slipway.token";

/** The token lasts as long as the tab. Behind a single-sign-on proxy there is none. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) =>
    sessionStorage.setItem(TOKEN, value.replace(/^\s*Bearer\s/i, "").replace(/\s/g, "")),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export class Problem extends Error {
  /** `status` is 0 if the server gave no answer. */
  constructor(status, detail) {
    super(detail);
    this.status = status;
    /** Asking again would get the same answer. */
    this.isRefusal = status >= 400 && status < 429;
  }
}

export async function send(method, path, query = {}, signal = AbortSignal.timeout(40_000)) {
  if (/[^!-~]/.test(token.get() ?? ""))
    throw new Problem(401, "The token holds characters that no token has.");
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const options = { method, headers, signal, redirect: "manual", cache: "no-store" };
  const response = await fetch(`api/v1/${path}${queryString(query)}`, options).catch(() => {
    throw new Problem(0, "The Slipway server does not answer.");
  });
  if (response.type === "opaqueredirect") {
    throw new Problem(
      0,
      "Your single-sign-on session has ended. Reload the page to sign in again.",
    );
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new Problem(response.status, problem?.detail ?? `The answer was HTTP ${response.status}.`);
}

export async function get(path, query) {
  const response = await send("GET", path, query);
  return response.json().catch(() => {
    throw new Problem(0, "The Slipway server's answer broke off.");
  });
}

/** The start of a long list, and whether there is more. */
export async function getMany(path, most = 5000) {
  const items = [];
  let pageToken;
  do {
    const page = await get(path, { pageSize: 1000, pageToken });
    items.push(...page.items);
    pageToken = page.nextPageToken;
  } while (pageToken && items.length < most);
  return { items, isCut: Boolean(pageToken) };
}

/** For a request whose failure must not fail the whole page: gives `{value}` or `{error}`. */
export function settled(promise) {
  return promise.then(
    (value) => ({ value }),
    (error) => ({ error }),
  );
}
