// Hears of changes from the server's stream. EventSource would not do: it cannot send a token.

import { send } from "./api.js";

const LONGEST_PAUSE = 15_000;

/** Follows the stream until `signal` aborts. Pages load what is current, so no cursor is kept. */
export async function follow(query, signal, { onChange, onState }) {
  let pause = 500;
  while (!signal.aborted) {
    try {
      const response = await send("GET", "events", query, signal);
      onState("live");
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        // The first message has only a cursor. Loading again then covers the time not connected.
        if (/^:\s*$/.test(chunk.value)) pause = 500;
        else onChange();
      }
    } catch (error) {
      if (signal.aborted) return;
      onState(error.status === 403 || error.status === 429 ? "polling" : "reconnecting");
    }
    await new Promise((resolve) => setTimeout(resolve, pause * (1 + Math.random())));
    pause = Math.min(pause * 2, LONGEST_PAUSE);
  }
}
