"""The classes and files of other frameworks that users bring: NexRL and NexAU."""
