"""How a reply is read: where its final answer stands, and what that answer says."""
