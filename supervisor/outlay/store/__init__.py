"""What outlives a process: events, tenants, approvals, and who owns each run."""
