"""Turn a job into plans. Outside `sources/`, only this package checks which kind of source a job has."""
