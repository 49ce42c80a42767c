// The dialog in which the user gives, changes or gives up an API key.

import { access, call } from "./api.js";
import { byId, memory, say } from "./dom.js";

const UNKNOWN = "The gateway does not know that key.";

/** Fires "change" when the page has another key, or none. */
export const keyChanges = new EventTarget();

export function askForKey(problem = "") {
  say(byId("key-problem"), problem);
  byId("key").value = "";
  byId("sign-out").hidden = !access.key;
  byId("change-key").hidden = false;
  byId("key-dialog").showModal();
}

/** For a key that the gateway has refused. */
export function askForAnotherKey() {
  if (!byId("key-dialog").open) askForKey(access.key ? UNKNOWN : "");
}

function useKey(key) {
  byId("key-dialog").close();
  if (key === access.key) return;
  access.key = key;
  memory.set("key", key);
  keyChanges.dispatchEvent(new Event("change"));
}

/** A key is tried before it is used, so that a slip of the hand does not end the chat. */
async function tryKey(event) {
  event.preventDefault();
  const key = byId("key").value.trim();
  try {
    await call("GET", "/v1/models", { key });
    if (byId("key-dialog").open) useKey(key);
  } catch (error) {
    say(byId("key-problem"), error.status === 401 ? UNKNOWN : error.message);
  }
}

export function start() {
  byId("change-key").hidden = !access.key;
  byId("change-key").onclick = () => askForKey();
  byId("key").form.onsubmit = tryKey;
  byId("cancel-key").onclick = () => byId("key-dialog").close();
  byId("sign-out").onclick = () => useKey("");
}
