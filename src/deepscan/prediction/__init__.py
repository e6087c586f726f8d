"""The prediction pipeline. Start at `run_pipeline` in `pipeline`; each stage has a module here."""
