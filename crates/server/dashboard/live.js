// Follows the server's event stream. It uses fetch, because EventSource cannot send a token.

import { send } from "./api.js";

const MAX_BACKOFF = 15_000;

/** Follows the stream until `signal` aborts. Pages load what is current, so no cursor is kept. */
export async function follow(query, signal, { onChange, onState }) {
  let backoff = 500;
  while (!signal.aborted) {
    try {
      const response = await send("GET", "events", query, signal);
      onState("live");
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        // The first message has only a cursor. Loading again then covers the time not connected.
        if (/^:\s*$/.test(chunk.value)) backoff = 500;
        else onChange();
      }
    } catch (error) {
      if (signal.aborted) return;
      onState(error.status === 403 || error.status === 429 ? "polling" : "reconnecting");
    }
    await new Promise((resolve) => setTimeout(resolve, backoff * (1 + Math.random())));
    backoff = Math.min(backoff * 2, MAX_BACKOFF);
  }
}
