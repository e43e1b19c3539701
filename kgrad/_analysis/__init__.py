"""What may be assumed of a model and its loss, why, and until when. The one cache is here too."""
