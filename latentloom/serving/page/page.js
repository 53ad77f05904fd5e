const KEPT_IMAGES = 48;

const find = (selector, within = document) => within.querySelector(selector);
const form = find("form");
const status = find("[role=status]");
const key = find("#key input");

async function call(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (key.value) headers.Authorization = `Bearer ${key.value}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) {
    find("#key").hidden = false;
    throw new Error("Enter this server's API key.");
  }
  // A proxy in front of the server answers in its own words.
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error?.message ?? `Error ${response.status}.`);
  return answer;
}

async function reporting(doing, work) {
  status.textContent = doing;
  status.className = "";
  try {
    await work();
    status.textContent = "";
  } catch (error) {
    status.textContent = error.message;
    status.className = "error";
  }
}

async function showDefaults() {
  const { components } = await call("openapi.json");
  for (const [name, schema] of Object.entries(components.schemas.ImageRequest.properties)) {
    const field = form.elements[name];
    if (field?.tagName !== "INPUT") continue;
    field.placeholder ||= schema.default ?? "";
    if ("minimum" in schema) field.min = schema.minimum;
    if ("maximum" in schema) field.max = schema.maximum;
  }
}

async function showModels() {
  const { data } = await call("v1/models");
  form.elements.model.replaceChildren(...data.map(({ id }) => new Option(id)));
}

async function generate() {
  const body = {};
  for (const { name, type, value } of form.elements) {
    if (name && value) body[name] = type === "number" ? Number(value) : value;
  }
  const { data } = await call("v1/images/generations", body);
  const gallery = find("main");
  gallery.prepend(...data.map((image) => figureOf(image, body)));
  while (gallery.children.length > KEPT_IMAGES) gallery.lastElementChild.remove();
}

function figureOf({ b64_json, seed, blanked }, { prompt, model = "base" }) {
  const figure = find("template").content.cloneNode(true);
  const source = `data:image/png;base64,${b64_json}`;
  Object.assign(find("img", figure), { src: source, alt: prompt });
  Object.assign(find("a", figure), { href: source, download: `${model}-seed${seed}.png` });
  const note = blanked ? ", blanked by the safety checker" : "";
  find("figcaption", figure).textContent = `${prompt} (${model}, seed ${seed}${note})`;
  return figure;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  find("button").disabled = true;
  await reporting("Generating…", generate);
  find("button").disabled = false;
});
key.addEventListener("change", () => reporting("", showModels));
reporting("", () => showDefaults().then(showModels));
