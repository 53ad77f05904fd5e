// The panels around a dataset's gallery.
import { html, useEffect, useState } from "./vendor/htm-preact.js";
import { post, useAction, useAnswer } from "./api.js";
import { Alert, count, Field, JobLine, submitting } from "./parts.js";

const WARNINGS = ["no caption", "duplicates", "tiny", "problems"];

export function Findings({ data: { findings, problems, path }, shape, setShape }) {
  const short = (text) => text.replaceAll(`${path}/`, "").replaceAll(`${path}\\`, "").replace(/\n +/g, "\n");
  const flagged = WARNINGS.filter((name) => findings[name] !== "0");
  const choose = (key, numbers, label) =>
    html`<${Field} label=${label} options=${numbers.map((x) => [x, x])} value=${shape[key]}
      onValue=${(value) => setShape({ ...shape, [key]: value })} />`;
  return html`<details class="card">
    <summary>
      Findings
      ${flagged.map((name) => html` <span class="badge stopped">${name}: ${findings[name].match(/^\w+/)[0]}</span>`)}
      ${flagged.length === 0 && html` <span class="badge finished">all in order</span>`}
    </summary>
    <div class="row">
      ${choose("size", [32, 256, 512, 768, 1024], "Training size")} ${choose("buckets", [1, 3, 5, 7, 11], "Buckets")}
    </div>
    <dl>${Object.entries(findings).map(([name, text]) => html`<dt>${name}</dt><dd>${short(text)}</dd>`)}</dl>
    <${Alert} error=${short(problems.join("\n"))} />
  </details>`;
}

export function Captioning({ path, onDone }) {
  const [order, setOrder] = useState({});
  const { data: [job] = [], reload } = useAnswer("jobs", { path }, 2);
  const action = useAction();
  const [seen, setSeen] = useState();
  useEffect(() => {
    if (seen && job && !["waiting", "running"].includes(job.state)) onDone();
    setSeen(job?.state);
  }, [job?.state]);
  const bound = (key) => ({ value: order[key], onValue: (value) => setOrder({ ...order, [key]: value }) });
  const start = () => action.run(() => post("caption", { path, ...order }).then(() => setSeen("waiting")).then(reload));
  return html`<details class="card">
    <summary>Write captions with a model</summary>
    <form class="row" onSubmit=${submitting(start)}>
      <${Field} label="Captioning model" placeholder="SmolVLM 500M, from the Hub" ...${bound("model")} />
      <${Field} label="Trigger word" placeholder="none" ...${bound("trigger")} />
      <label class="check">
        <input type="checkbox" onChange=${(event) => setOrder({ ...order, overwrite: event.target.checked })} />
        Replace existing captions, with no undo
      </label>
      <button>Write captions</button>
    </form>
    <${Alert} error=${action.error} />
    ${job && html`<${JobLine} job=${job} title="Captioning" onChange=${reload} />`}
  </details>`;
}

export function TagTools({ images, isBusy, onEdits, onExclude, onClear }) {
  const [tag, setTag] = useState("");
  const [other, setOther] = useState("");
  const clean = (text) => text.trim().replace(/\s+/g, " ");
  const isIt = (text) => text.toLowerCase() === clean(tag).toLowerCase();
  function apply(change) {
    function edited(line) {
      const tags = line.split(",").map(clean).filter(Boolean);
      const next = change(tags).filter(Boolean);
      return next.join() === tags.join() ? line : [...new Set(next)].join(", ");
    }
    const edit = ({ name, caption }) => ({ name, before: caption, after: caption.split("\n").map(edited).filter(Boolean).join("\n") });
    onEdits(images.map(edit).filter(({ before, after }) => before !== after));
  }
  const button = (text, change, isReady = clean(tag)) =>
    html`<button disabled=${isBusy || !isReady} onClick=${() => apply(change)}>${text}</button>`;
  return html`<div class="card row selection">
    <strong>${images.length.toLocaleString("en")} selected</strong>
    <${Field} label="Tag" value=${tag} onValue=${setTag} />
    ${button("Add tag", (tags) => (tags.some(isIt) ? tags : [...tags, clean(tag)]))}
    ${button("Remove tag", (tags) => tags.filter((x) => !isIt(x)))}
    <${Field} label="Replace with" value=${other} onValue=${setOther} />
    ${button("Replace", (tags) => tags.map((x) => (isIt(x) ? clean(other) : x)), clean(tag) && clean(other))}
    <button disabled=${isBusy} onClick=${onExclude}>Exclude ${count(images.length, "image")}</button>
    <button onClick=${onClear}>Done</button>
  </div>`;
}
