"""One module per framework. Each has `train(workload, tick, ...)`; see `workloads.Tick`."""
