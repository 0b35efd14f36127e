"""From text to tokens with named anchors.

`encoding` holds `encode` and `encode_text`. It makes each row in these steps:

1. `templates` puts an example into a prompt, and `chats` finds each turn in a rendered chat.
2. `spans` finds the characters of each named part.
3. `tokenizing` turns the prompt into tokens, and characters into token positions.
4. `batch` pads the rows, and keeps a mask for each name. `anchors` combines those masks.

`splicing` swaps tokens between batches, `display` shows a batch in Jupyter, and `thoughts` knows
how thinking models mark their thoughts.
"""
