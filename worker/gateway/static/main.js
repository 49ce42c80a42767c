// Starts the page's parts, and keeps its models and its fleet current.

import { access, call } from "./api.js";
import * as chat from "./chat.js";
import * as composer from "./composer.js";
import { byId, pause, say } from "./dom.js";
import * as fleet from "./fleet.js";
import * as key from "./key.js";
import * as options from "./options.js";

const FLEET_INTERVAL = 500;
const MODELS_INTERVAL = 3000;

/** The key that the gateway last refused. The user is asked for another only once. */
let refusedKey = null;

async function refreshModels() {
  const tried = access.key;
  try {
    const { data } = await call("GET", "/v1/models");
    if (tried !== access.key) return;
    options.showModels(data);
    say(byId("notice"), options.modelNotice());
  } catch (error) {
    if (tried !== access.key) return;
    say(byId("notice"), error.message);
    if (error.status !== 401 || tried === refusedKey) return;
    refusedKey = tried;
    key.askForAnotherKey();
  }
}

async function keepCalling(refresh, interval) {
  for (;;) {
    if (!document.hidden) await refresh();
    await pause(interval);
  }
}

function showView(view) {
  document.body.dataset.view = view;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaPressed = tab.dataset.view === view;
}

function signOut() {
  chat.clear();
  composer.setDraft({ text: "", images: [] });
  options.forgetChoices();
}

key.keyChanges.addEventListener("change", () => {
  if (access.key) chat.retire();
  else signOut();
  showView("chat");
  refreshModels();
});
chat.changes.addEventListener("failure", ({ detail }) => {
  if (detail.final.error.code === "invalid_api_key") key.askForAnotherKey();
});
options.modelChanges.addEventListener("change", refreshModels);
byId("new-chat").onclick = () => {
  chat.clear();
  showView("chat");
  byId("text").focus();
};
for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => showView(tab.dataset.view);

for (const part of [key, options, composer, fleet]) part.start();
chat.restore();
keepCalling(refreshModels, MODELS_INTERVAL);
keepCalling(fleet.refresh, FLEET_INTERVAL);
