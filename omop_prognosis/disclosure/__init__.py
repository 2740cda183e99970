"""Statistical disclosure control: which numbers may leave a run's `patients/` folder.

It rests on one threshold, the site file's `min_cell_count`. No other module holds that number. One that builds a
vocabulary, a calibration curve or a sentence asks `is_enough`, `is_small` or `min_cell_count` here, so a search for
those three names finds every such place.

| Module | What it decides |
|---|---|
| `counts` | Which counts are hidden or rounded, and which codes, columns and months are common enough to name |
| `quantiles` | Which quantiles a tokenizer, a tree or Table 1 may hold, and to how many figures |
| `metrics` | Which metrics, paired differences and subgroups are hidden or rounded |
| `thresholds` | Which results at thresholds lie too close to one another to be published together |
| `curves` | How coarse the steps of published curves are |
"""
