"""Loading models. Only a process that runs one imports these modules."""
