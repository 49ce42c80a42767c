// Vercel's AI SDK, which speaks Responses with its OpenAI provider, and Messages with its Anthropic one.
// It takes the same steps as the Python programs, and reports them as conversation.py does.
import { readFileSync } from "node:fs";
import net from "node:net";

import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { MODEL, PICTURE, OPENAI_BASE_URL } = process.env;
const GREETING = "Hello, I am Ada.";

const hosts = new Set();
const connect = net.Socket.prototype.connect;
net.Socket.prototype.connect = function (...given) {
  const { host } = given.flat()[0];
  hosts.add(host);
  if (host !== "127.0.0.1") throw new Error(`a client tried to reach ${host}`);
  return connect.apply(this, given);
};

const errand = {
  prompt: "How is the weather where Ada is?",
  stopWhen: stepCountIs(5),
  tools: {
    locate: tool({
      inputSchema: z.object({ person: z.string() }),
      execute: ({ person }) => ({ Ada: "Tromsø" })[person],
    }),
    weather: tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `snow in ${city}` }),
  },
};

const user = (content) => ({ role: "user", content });

function stepsOf(name, model) {
  const common = { model, system: `You talk to ${name}.` };
  const ask = (options) => generateText({ ...common, ...options });
  let first;

  async function streamed(options) {
    const pieces = [];
    for await (const part of streamText({ ...common, ...options }).fullStream) {
      if (part.type === "error") throw part.error;
      if (part.type === "text-delta") pieces.push(part.text);
    }
    return pieces;
  }

  return {
    async chat() {
      first = await ask({ prompt: GREETING });
      return first.text;
    },
    stream: () => streamed({ prompt: GREETING }),
    async second_turn() {
      return (await ask({ messages: [user(GREETING), ...first.response.messages, user("Who am I?")] })).text;
    },
    tools: async () => (await ask(errand)).text,
    streamed_tools: async () => (await streamed(errand)).join(""),
    async structured() {
      const schema = z.object({ name: z.string(), population: z.number().int() });
      return (await ask({ prompt: "Name a city.", output: Output.object({ schema }) })).output;
    },
    async image() {
      const parts = [
        { type: "text", text: "What is this?" },
        { type: "image", image: readFileSync(PICTURE) },
      ];
      return (await ask({ messages: [user(parts)] })).text;
    },
  };
}

// Unlike Anthropic's own SDK, this provider wants /v1 in its base URL.
const anthropic = createAnthropic({ baseURL: OPENAI_BASE_URL });
const results = {};
for (const [name, model] of Object.entries({ VercelAi: openai(MODEL), VercelAiOnMessages: anthropic(MODEL) })) {
  results[name] = {};
  for (const [step, run] of Object.entries(stepsOf(name, model))) {
    results[name][step] = await run().catch((error) => ({ raised: `${error.stack}\n${error.cause ?? ""}` }));
  }
}
console.log(JSON.stringify({ results, hosts: [...hosts] }));
