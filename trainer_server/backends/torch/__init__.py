"""The back ends on plain torch: one for language models, and one for policies that act in a simulator."""
