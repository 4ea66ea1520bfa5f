"""Programs that the agent hands to another interpreter, such as a stack's."""
