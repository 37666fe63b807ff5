"""From a job to its plans. Outside `sources/`, only this package asks what kind of source a job has."""
