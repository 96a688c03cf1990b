"""The open supervisor: what it is made of, and the runs that it starts, resumes and parks."""
