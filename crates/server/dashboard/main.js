// Signs in, shows the page that the URL names, and keeps it current.

import { get, Problem, settled, token } from "./api.js";
import { h, render } from "./dom.js";
import { listenForKeys } from "./keys.js";
import { follow } from "./live.js";
import { job } from "./pages/job/index.js";
import { lineage } from "./pages/lineage.js";
import { builds, clusters, jobs, services } from "./pages/lists.js";
import { nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { queues } from "./pages/queues.js";
import { signIn } from "./pages/sign-in.js";
import { empty, failure, loading, staleNotice } from "./parts/states.js";
import { amendUrl, currentRoute, linkTo, queryString } from "./route.js";
import { chooseNamespace, shell } from "./shell.js";

/** Pod counts, logs and queues change without an event. */
const POLL_EVERY = 5000;
/** However busy the stream, a page loads at most this often. */
const MIN_RELOAD_INTERVAL = 1000;
/** After this long without an answer, the page says so. It keeps waiting. */
const OVERDUE_AFTER = 8000;
/** How long the last view may stay while the next one loads, so that a quick load does not flash. */
const GRACE = 200;

const PAGES = new Map(
  Object.entries({ "": overview, jobs, queues, nodes, builds, services, clusters, lineage }),
);
const MISSING = {
  title: () => "Not found",
  load: async () => ({}),
  view: () =>
    empty(
      "compass",
      "There is no such page",
      "",
      h("a.button", { href: linkTo("") }, "Go to the overview"),
    ),
};
const UNSCOPED = {
  title: () => "Choose a namespace",
  load: async () => ({}),
  view: (_, { viewer }) => chooseNamespace(viewer),
};

const root = document.getElementById("app");
let viewer;
/** The state of the page at the current URL. Responses for an earlier URL are dropped. */
let visit;
let stream = {};
let startTimer;

async function start() {
  leave();
  const showFailure = (error) => render(root, h("main.alone", failure(error, start)));
  const timer = setTimeout(() => showFailure(overdue()), OVERDUE_AFTER);
  startTimer = timer;
  const { value, error } = await settled(get("me"));
  // A later start has taken over.
  if (startTimer !== timer) return;
  clearTimeout(timer);
  viewer = value;
  if (viewer) return navigate();
  if (error.status === 401) return askForToken(token.get() && error.message);
  showFailure(error);
  if (!error.isRefusal) startTimer = setTimeout(start, POLL_EVERY);
}

const overdue = () => new Problem(0, "The Slipway server is slow to answer.");

function leave() {
  clearTimeout(startTimer);
  clearTimeout(visit?.timer);
  stream.controller?.abort();
  [viewer, visit, stream, startTimer] = [null, null, {}, null];
}

function askForToken(errorMessage) {
  leave();
  token.forget();
  document.title = "Sign in · Slipway";
  render(root, signIn(errorMessage, start));
  root.querySelector("input").focus();
}

/** A link may carry a token. Browsers send no fragment to servers, and it leaves the URL at once. */
function takeToken() {
  const { query } = currentRoute();
  if (!query.token) return false;
  token.set(query.token);
  amendUrl({ token: null });
  return true;
}

function homeNamespace() {
  if (viewer.allNamespaces) return undefined;
  return viewer.namespaces[0] ?? viewer.name.match(/^system:serviceaccount:([^:]+):/)?.[1];
}

function navigate() {
  // The URL names the namespace even if the viewer has only one, since its next reader may not.
  if (!currentRoute().query.namespace) amendUrl({ namespace: homeNamespace() });
  const { path, query } = currentRoute();
  const uid = path.match(/^jobs\/([\w-]+)$/)?.[1];
  const { namespace } = query;
  const hasScope = uid || namespace || viewer.allNamespaces;
  const page = hasScope ? (uid ? job : (PAGES.get(path) ?? MISSING)) : UNSCOPED;
  const before = visit;
  clearTimeout(before?.timer);
  const isSamePage = before?.path === path && before.page === page;
  // Figures never outlive the URL that they were loaded for. A page names what does.
  const data = isSamePage && before.data ? page.lasting?.(before.data) : null;
  const current = { page, path, data, context: { viewer, namespace, query, uid, refresh } };
  visit = current;
  if (isSamePage) setTimeout(() => current === visit && draw(), GRACE);
  else draw();
  if (before && before.path !== path) {
    scrollTo(0, 0);
    root.querySelector("main").focus({ preventScroll: true });
  }
  listen();
  refresh();
}

async function refresh() {
  const current = visit;
  if (!current) return;
  current.isOutdated = true;
  if (current.isLoading) return;
  clearTimeout(current.timer);
  Object.assign(current, { isLoading: true, isOutdated: false });
  current.timer = setTimeout(() => {
    current.error ??= overdue();
    draw();
  }, OVERDUE_AFTER);
  const { value, error } = await settled(current.page.load(current.context));
  if (current !== visit) return;
  if (error?.status === 401) return askForToken("Your token has expired. Sign in again.");
  // A transient error keeps the old content. A refusal, such as 403 or 404, removes it.
  const data = value ?? (error.isRefusal ? null : current.data);
  Object.assign(current, { data, error, isLoading: false, loadedAt: Date.now() });
  schedule(current.isOutdated ? MIN_RELOAD_INTERVAL : POLL_EVERY);
  listen();
  draw();
}

function schedule(delay) {
  if (visit.isLoading) return;
  clearTimeout(visit.timer);
  if (!document.hidden) visit.timer = setTimeout(refresh, delay);
}

/** A hidden tab gives up its stream: browsers and the server both allow only a few. */
function listen() {
  const { uid, namespace } = visit.context;
  const ofJob = viewer.allNamespaces ? null : (visit.data?.job?.namespace ?? namespace);
  const query = { uid, namespace: uid ? ofJob : namespace };
  const key = document.hidden ? null : queryString(query);
  if (stream.key === key) return;
  stream.controller?.abort();
  stream = { ...stream, key, controller: new AbortController() };
  if (key === null) return;
  follow(query, stream.controller.signal, {
    onChange() {
      if (visit.isLoading) visit.isOutdated = true;
      else schedule(visit.loadedAt + MIN_RELOAD_INTERVAL - Date.now());
    },
    onState(state, error) {
      if (state === "live" && stream.state === "live") return;
      Object.assign(stream, { state, error });
      draw();
    },
  });
}

function draw() {
  const { page, path, context, data, error } = visit;
  document.title = `${page.title(data)} · Slipway`;
  const outage = error && !error.isRefusal ? error : null;
  const frame = {
    ...context,
    path: page.section?.(data) ?? path,
    state: outage ? "reconnecting" : stream.state,
    signOut: () => askForToken(),
  };
  const placeholder = () => [page.frame?.(context), error ? failure(error, refresh) : loading()];
  const body = [
    data && (outage ?? stream.error) && staleNotice(outage ?? stream.error),
    h(".page", { key: `/${path}` }, data ? page.view(data, context) : placeholder()),
  ];
  render(root, shell(frame, body));
  page.drawn?.();
}

addEventListener("hashchange", () => (takeToken() ? start() : viewer && navigate()));
document.addEventListener("visibilitychange", () => {
  if (!visit) return;
  listen();
  schedule(0);
});
listenForKeys();
takeToken();
start();
