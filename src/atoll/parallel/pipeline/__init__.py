"""Pipeline parallelism. A schedule is data, which `validate` checks and `PipelineRunner` runs."""
