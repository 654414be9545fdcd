// Follows the server's event stream. It uses fetch, because EventSource cannot send a token.

import { Problem, send } from "./api.js";

const MAX_BACKOFF = 15_000;
/** The server sends something at least every 21 s. */
const MAX_SILENCE = 30_000;

/**
 * Follows the stream until `signal` aborts. Pages load what is current, so no cursor is kept.
 * `onState` gets "live", "polling", or "reconnecting" with the error.
 */
export async function follow(query, signal, { onChange, onState }) {
  let backoff = 500;
  while (!signal.aborted) {
    try {
      for await (const message of messages(query, signal)) {
        const problem = message.match(/^event: error\ndata: (.*)/)?.[1];
        if (problem) {
          const { status, detail } = JSON.parse(problem);
          throw new Problem(status, detail);
        }
        onState("live");
        // The first message has only a cursor. Loading again then covers the time not connected.
        if (message === ":") backoff = 500;
        else onChange();
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 403 || error.status === 429) onState("polling");
      else onState("reconnecting", error instanceof Problem ? error : brokenOff());
    }
    await new Promise((resolve) => setTimeout(resolve, backoff * (1 + Math.random())));
    backoff = Math.min(backoff * 2, MAX_BACKOFF);
  }
}

const brokenOff = () => new Problem(0, "The Slipway server does not answer.");

/** The messages of one connection. It fails if the server falls silent. */
async function* messages(query, signal) {
  const connection = new AbortController();
  const watch = () => setTimeout(() => connection.abort(), MAX_SILENCE);
  let watchdog = watch();
  try {
    const response = await send(
      "GET",
      "events",
      query,
      AbortSignal.any([signal, connection.signal]),
    );
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partial = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      clearTimeout(watchdog);
      watchdog = watch();
      const whole = (partial + chunk.value).split("\n\n");
      partial = whole.pop();
      yield* whole;
    }
  } finally {
    clearTimeout(watchdog);
    connection.abort();
  }
}
