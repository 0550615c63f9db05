// The panel that shows the progress and the outcome of a run or an export.

import { createElement, getElement } from "./dom.js";
import { formatDuration, formatNumber } from "./numbers.js";

/** @import { ResultsStatus } from "./results_panel.js" */

/**
 * @typedef {object} JobStatus See JobStatus in job_runner.py.
 * @property {number} id Counts from 1. It is 0 until the first job.
 * @property {"idle" | "running" | "done" | "stopped" | "failed"} state
 * @property {string} title
 * @property {number} completedCount
 * @property {number | null} totalCount
 * @property {number | null} remainingSeconds
 * @property {string[]} warnings
 * @property {string[]} messages
 * @property {string | null} exportName
 */

export class JobPanel {
  /** @type {JobStatus | null} */
  #job = null;
  #dismissedJobId = 0;

  /** @param {() => void} onStop The user has asked to stop the running job. */
  constructor(onStop) {
    getElement("job-close").onclick = () => {
      if (this.#job.state === "running") {
        onStop();
      } else {
        this.#dismissedJobId = this.#job.id;
        getElement("job").hidden = true;
      }
    };
  }

  /**
   * Show the status of the latest job, unless the user has dismissed it.
   * @param {JobStatus} status
   * @param {ResultsStatus} results
   */
  showJob(status, results) {
    const job = { ...status, title: getTitle(status, results) };
    // Rebuilding an unchanged panel would clear the user's text selection.
    if (JSON.stringify(job) === JSON.stringify(this.#job)) return;
    this.#job = job;
    const isRunning = job.state === "running";
    getElement("run").disabled = isRunning;
    getElement("export").disabled = isRunning;
    // A restarted server numbers its jobs from 1 again.
    if (job.state === "idle") this.#dismissedJobId = 0;
    getElement("job").hidden = job.id <= this.#dismissedJobId;
    if (getElement("job").hidden) return;

    getElement("job-title").textContent = job.title;
    getElement("job-close").textContent = isRunning ? "Stop" : "Close";
    const messages = [...job.messages];
    const progressBar = getElement("job-progress");
    progressBar.hidden = !isRunning;
    if (isRunning && job.totalCount) {
      progressBar.value = job.completedCount / job.totalCount;
      messages.push(formatProgress(job));
    } else {
      // Without a value, the bar is indeterminate.
      progressBar.removeAttribute("value");
    }
    getElement("job-details").replaceChildren(
      ...job.warnings.map((warning) => createElement("p", { className: "warning" }, warning)),
      ...messages.map((message) => createElement("p", {}, message)),
    );
  }
}

/** Return the job's title, unless that reports a result that no longer matches the labels. */
function getTitle({ state, title, exportName }, { outdatedReason, exports }) {
  if (state !== "done") return title;
  if (exportName === null) return outdatedReason ? "The masks are out of date" : title;
  const isOutdated = outdatedReason || exports.find(({ name }) => name === exportName)?.isOutdated;
  return isOutdated ? "The export is out of date" : title;
}

/** Format a job's progress: "12 of 300, 40 s left". */
function formatProgress({ completedCount, totalCount, remainingSeconds }) {
  const counts = `${formatNumber(completedCount)} of ${formatNumber(totalCount)}`;
  return remainingSeconds ? `${counts}, ${formatDuration(remainingSeconds)} left` : counts;
}
