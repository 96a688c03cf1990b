"""What a person asks for: settings, agents, plans, decisions and commands."""
