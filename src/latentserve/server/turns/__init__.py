"""What Messages and Responses have in common: a turn is a list of typed blocks, in the request and in the reply."""
