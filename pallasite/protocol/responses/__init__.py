"""OpenAI's Responses, without stored state: each call is a chat in another shape."""
