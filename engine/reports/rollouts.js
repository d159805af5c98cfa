// Hides and reorders the rollouts that are on the page already. It reads only their numbers, and never their text.
const controls = document.getElementById("controls");
const list = document.getElementById("rollouts");
const groups = [...list.children];
const ORDERS = {
  step: () => 0,
  highest: rewards => -Math.max(...rewards),
  lowest: rewards => Math.min(...rewards),
  spread: rewards => Math.min(...rewards) - Math.max(...rewards),
};

function show() {
  const field = name => controls.elements[name]?.value ?? "";
  const rewardOf = sample => JSON.parse(sample.dataset.rewards)[Number(field("reward"))];
  const isWithin = reward =>
    (field("from") === "" || (reward !== null && reward >= Number(field("from")))) &&
    (field("to") === "" || (reward !== null && reward <= Number(field("to"))));

  let count = 0;
  const keys = new Map();
  for (const group of groups) {
    const samples = [...group.querySelectorAll(".sample")];
    samples.forEach(sample => (sample.hidden = !isWithin(rewardOf(sample))));
    const kept = samples.filter(sample => !sample.hidden);
    group.hidden = !kept.length || !["", group.dataset.step].includes(field("step"));
    count += group.hidden ? 0 : kept.length;
    const rewards = kept.map(rewardOf).filter(reward => reward !== null);
    keys.set(group, rewards.length ? ORDERS[field("order") || "step"](rewards) : Number.MAX_VALUE);
  }
  list.append(...[...groups].sort((one, other) => keys.get(one) - keys.get(other)));
  controls.elements.count.value = `${count} samples`;
}

controls.addEventListener("input", show);
controls.addEventListener("submit", event => event.preventDefault());
addEventListener("pageshow", show); // after a reload, the browser has put the old choices back by then
controls.hidden = false;
show();
