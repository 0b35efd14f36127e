from .errors import AnchorlensError as AnchorlensError
