"""DGX Cloud Lepton. It has no route to files, so a run goes out in its job and comes back in its log."""
