// All of a page's state is in the URL's fragment: `#/jobs?phase=Failed`. So any view can be shared,
// and the dashboard works under any path prefix.

export function currentRoute() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { path, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Leaves out what is empty. */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** A link to a page, which stays in the chosen namespace. */
export function linkTo(path, query = {}) {
  return `#/${path}${queryString({ namespace: currentRoute().query.namespace, ...query })}`;
}

/** A link to this page with some parameters changed, from the first page of its list. */
export function linkWith(changes) {
  const { path, query } = currentRoute();
  return linkTo(path, { ...query, pageToken: null, ...changes });
}

/** Changes parameters of the URL, with no navigation and no entry in the browser's history. */
export function amendUrl(changes) {
  const { path, query } = currentRoute();
  history.replaceState(null, "", `#/${path}${queryString({ ...query, ...changes })}`);
}

export const jobLink = (uid, query) => linkTo(`jobs/${encodeURIComponent(uid)}`, query);

export function go(link) {
  location.hash = link;
}
