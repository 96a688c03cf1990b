"""The run that `outlay demo` shows. Only its model and its data are made up."""
