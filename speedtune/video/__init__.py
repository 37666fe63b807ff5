"""What the adapters of video readers share: the frames of one video in the call cache."""
