// Whatever comes from the model or the server is put into the page as text, never as HTML.

const $ = (id) => document.getElementById(id);
const POLL_MILLISECONDS = 1000;
// Every turn sends all of the chat's images, and a request's size is limited.
const LARGE_IMAGE_BYTES = 2 ** 21;
const MOST_IMAGE_PIXELS = 2 ** 22;
let messages = [];
let running = null; // the AbortController of the reply that is being read
let listedFor; // the model that was loaded when the list was last read

function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  return Object.assign(child, { textContent: text, className });
}

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  $("key-form").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

function chatRequest(chat) {
  const system = $("system").value.trim();
  return JSON.stringify({
    model: $("model").value,
    messages: system ? [{ role: "system", content: system }, ...chat] : chat,
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    reasoning_effort: $("effort").value || null,
    stream: true,
    stream_options: { include_usage: true },
  });
}

// Keeps the end of the chat in view, unless the reader has scrolled up.
function following(change) {
  const turns = $("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function addReply() {
  const turn = add($("turns"), "div", "", "turn assistant");
  const thinking = Object.assign(add(turn, "details"), { hidden: true, open: true });
  add(thinking, "summary", "Reasoning");
  return {
    thinking,
    reasoning: add(thinking, "div", "", "reasoning"),
    answer: add(turn, "div", "", "answer"),
    footnote: add(turn, "div", "Reading the prompt…", "footnote"),
  };
}

function show(view, { choices: [choice], usage }) {
  const { content, reasoning_content: reasoning } = choice?.delta ?? {};
  if (reasoning) {
    view.thinking.hidden = false;
    view.reasoning.append(reasoning);
  }
  if (content) {
    if (!view.answer.hasChildNodes()) view.thinking.open = false;
    view.answer.append(content);
  }
  if (choice) view.footnote.textContent = choice.finish_reason === "length" ? "Cut short. " : "";
  if (usage) {
    const cached = usage.prompt_tokens_details.cached_tokens;
    view.footnote.append(
      `${count(usage.completion_tokens)} tokens. ` +
        `Prompt: ${count(usage.prompt_tokens)}, of which ${count(cached)} cached.`,
    );
  }
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file); // upright, and an error if it is no image
  if (file.size <= LARGE_IMAGE_BYTES && $("files").accept.split(",").includes(file.type)) {
    const reader = new FileReader();
    await new Promise((done) => Object.assign(reader, { onloadend: done }).readAsDataURL(file));
    return reader.result;
  }
  const scale = Math.min(1, Math.sqrt(MOST_IMAGE_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

function addImage(parent, src) {
  Object.assign(add(parent, "img"), { src, alt: "Image" });
}

function attach(url) {
  const button = Object.assign(add($("attached"), "button"), { title: "Remove this image" });
  button.onclick = () => button.remove();
  addImage(button, url);
}

async function attachFiles(files) {
  for (const file of [...files]) {
    try {
      attach(await dataUrlOf(file));
    } catch {
      following(() => add($("turns"), "div", `${file.name} is not an image.`, "footnote error"));
    }
  }
}

const attachedImages = () => [...$("attached").querySelectorAll("img")].map(({ src }) => src);

async function send(text, images) {
  const chat = messages;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...parts, { type: "text", text }] : text;
  const question = { role: "user", content };
  const turn = add($("turns"), "div", "", "turn user");
  images.forEach((url) => addImage(turn, url));
  turn.append(text);
  const view = addReply();
  $("turns").scrollTop = $("turns").scrollHeight;
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const options = { method: "POST", body: chatRequest([...chat, question]) };
    const response = await request("v1/chat/completions", { ...options, signal: running.signal });
    for await (const chunk of chunksOf(response)) following(() => show(view, chunk));
  } catch (error) {
    const stopped = running.signal.aborted;
    following(() => (view.footnote.textContent = stopped ? "Stopped." : error.message));
    view.footnote.classList.toggle("error", !stopped);
  }
  running = null;
  $("send").textContent = "Send";
  const [answer, reasoning] = [view.answer.textContent, view.reasoning.textContent];
  if (answer || reasoning) {
    chat.push(question, { role: "assistant", content: answer, reasoning_content: reasoning });
  } else if (chat === messages) {
    $("prompt").value ||= text; // so that it can be sent again
    images.forEach(attach);
  }
}

const count = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => (share == null ? "–" : `${(share * 100).toFixed(1)}%`);

function speed(now, last) {
  const rate = (value) => `${value < 100 ? value.toFixed(1) : count(value)} tokens/s`;
  return now ? rate(now) : last ? `last ${rate(last)}` : "–";
}

// The table that the server prints at its start, turned so that it fits: a column for each device.
function showPlacement(text) {
  if ($("placement").dataset.text === text) return;
  $("placement").dataset.text = text;
  const lines = text.split("\n");
  const isRow = (line) => line.includes("  ") && !line.startsWith("Note:");
  const rows = lines.filter(isRow).map((line) => line.split(/ {2,}/));
  $("placement").replaceChildren();
  rows[0]?.forEach((_, column) => {
    const line = add($("placement"), "tr");
    rows.forEach((row, index) => add(line, index && column ? "td" : "th", row[column]));
  });
  $("remarks").textContent = lines.filter((line) => !isRow(line)).join("\n");
}

function showStatistics({ statistics: now, last }) {
  $("reply-rate").textContent = speed(now.reply_rate, last?.reply_rate);
  $("prompt-rate").textContent = speed(now.prompt_rate, last?.prompt_rate);
  $("requests").textContent = `${now.running} running, ${now.waiting} waiting`;
  $("prefix-hits").textContent = percent(now.prefix_hit_rate);
  $("expert-hits").textContent = percent(now.expert_hit_rate);
  $("draft-hits").textContent = percent(now.draft_acceptance);
  $("kv").textContent = `${count(now.kv_used_tokens)} in use, ${count(now.kv_cached_tokens)} kept`;
}

async function listModels(status) {
  const { data } = await (await request("v1/models")).json();
  const options = data.map(({ id, loaded }) =>
    Object.assign(new Option(id, id), { disabled: !loaded && !status.switches }),
  );
  $("model").replaceChildren(...options);
  listedFor = status.model;
}

async function refresh() {
  let state;
  try {
    const status = await (await request("status")).json();
    state = status.state;
    $("state").title = status.failure ?? "";
    if (!$("model").length || (status.model && status.model !== listedFor)) await listModels(status);
    $("attach").hidden = !(status.reads_images || status.switches);
    showPlacement(status.placement ?? "");
    if (status.statistics) showStatistics(status);
  } catch {
    state = $("key-form").hidden ? "no connection" : "needs a key";
  }
  $("state").textContent = state === "empty" ? "no model loaded" : state;
  $("state").classList.toggle("ready", state === "ready");
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const [text, images] = [$("prompt").value, attachedImages()];
  if (running) {
    running.abort();
  } else if (text.trim() || images.length) {
    $("prompt").value = "";
    $("attached").replaceChildren();
    send(text, images);
  }
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles($("files").files);
  $("files").value = "";
};
$("prompt").onpaste = ({ clipboardData: pasted }) => {
  // Office programs offer a picture of the text that was copied, too.
  if (!$("attach").hidden && !pasted.getData("text/plain")) attachFiles(pasted.files);
};
document.ondragover = document.ondrop = (event) => {
  if ($("attach").hidden || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attachFiles(event.dataTransfer.files);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("attached").replaceChildren();
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
