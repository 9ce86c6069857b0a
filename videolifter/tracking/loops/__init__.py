"""Loop detection: image retrieval, matching and the verification of loop candidates."""
