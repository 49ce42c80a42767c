import { access, call } from "./api.js";
import * as chat from "./chat.js";
import { byId, element, memory, pause } from "./dom.js";
import { refreshFleet } from "./fleet.js";

const TEMPERATURE = 0.4;
const FLEET_INTERVAL = 500;
const MODELS_INTERVAL = 3000;

const choices = memory.get("choices", { model: "", tools: [], colour: true });
let models = [];
let refusedKey = null;

function choose(changes) {
  memory.set("choices", Object.assign(choices, changes));
  byId("colour").checked = choices.colour;
  byId("turns").classList.toggle("coloured", choices.colour);
}

const offeredTools = () => models.find((model) => model.id === byId("model").value)?.tools ?? [];

async function refreshModels() {
  const key = access.key;
  let notice = "";
  try {
    const { data } = await call("GET", "/v1/models");
    if (JSON.stringify(data) !== JSON.stringify(models)) showModels(data);
    if (!data.length) notice = "No worker is running yet.";
  } catch (error) {
    notice = error.status === 401 ? "This gateway needs an API key." : error.message;
    if (error.status === 401 && key === access.key && key !== refusedKey) {
      refusedKey = key;
      askForKey(key ? "The gateway does not know that key." : "It is kept in this tab only.");
    }
  }
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  byId("change-key").hidden = !access.key && refusedKey === null;
}

function showModels(served) {
  models = served;
  const options = models.map(({ id }) => new Option(id, id, false, id === choices.model));
  byId("model").replaceChildren(...(options.length ? options : [new Option("No model", "")]));
  showTools();
}

function showTools() {
  byId("tools").replaceChildren(...offeredTools().map(toolButton));
}

function toolButton(name) {
  const button = element("button", "", name);
  Object.assign(button, { type: "button", title: "Let the model use this tool" });
  button.ariaPressed = choices.tools.includes(name);
  button.onclick = () => {
    const others = choices.tools.filter((tool) => tool !== name);
    choose({ tools: choices.tools.includes(name) ? others : [...others, name] });
    button.ariaPressed = choices.tools.includes(name);
  };
  return button;
}

function askForKey(advice) {
  byId("key-advice").textContent = advice;
  byId("key").value = "";
  byId("key-dialog").showModal();
}

function send(text) {
  if (!text.trim() || chat.isBusy()) return;
  const plugins = offeredTools().filter((tool) => choices.tools.includes(tool));
  chat.ask(text, { model: byId("model").value || null, temperature: TEMPERATURE, plugins });
  byId("text").value = "";
}

async function keepCalling(refresh, interval) {
  for (;;) {
    if (!document.hidden) await refresh();
    await pause(interval);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send(byId("text").value);
};
byId("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send(byId("text").value);
  }
};
byId("stop").onclick = chat.stop;
byId("new-chat").onclick = chat.clear;
byId("colour").onchange = () => choose({ colour: byId("colour").checked });
byId("model").onchange = () => {
  choose({ model: byId("model").value });
  showTools();
};
byId("change-key").onclick = () => askForKey("It is kept in this tab only.");
byId("key").form.onsubmit = () => {
  access.key = byId("key").value.trim();
  refusedKey = null;
  memory.set("key", access.key);
  refreshModels();
};
for (const suggestion of byId("suggestions").children) suggestion.onclick = () => send(suggestion.textContent);
const tabs = [...document.querySelectorAll("nav button")];
for (const tab of tabs) {
  tab.onclick = () => {
    document.body.dataset.view = tab.dataset.view;
    tabs.forEach((other) => (other.ariaPressed = other === tab));
  };
}

choose({});
showModels([]);
chat.restore();
keepCalling(refreshModels, MODELS_INTERVAL);
keepCalling(refreshFleet, FLEET_INTERVAL);
