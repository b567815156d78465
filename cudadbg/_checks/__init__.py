"""The range checks, and when a deferred one's failure is raised."""
