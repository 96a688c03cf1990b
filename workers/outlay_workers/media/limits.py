"""How much may be read. What comes out fits one request to the API, and one frame."""

MB = 1_000_000

LARGEST_SOURCE = 200 * MB
MOST_PIXELS = 120_000_000
"""In a picture before it is scaled down."""

MOST_FILES = 1_000
MOST_PAGES = 100
MOST_PICTURES = 100
MOST_PICTURE_BYTES = 15 * MB
MOST_TEXT_BYTES = 2 * MB

LONGEST_SIDE = 2_000
"""The most that the API takes in a request with over 20 pictures."""
LARGEST_PICTURE = 3 * MB
"""The API takes 5 MB, counted in base64."""
LEAST_ROOM = MOST_PICTURE_BYTES // MOST_PICTURES
"""No picture need be made smaller than this, however many there are."""

PAGE_SIDE = 1_568
LARGEST_PAGE = 400_000
PDF_SECONDS = 120
PDF_MEMORY = 2_000 * MB

LONGEST_NAME = 100


class Unreadable(Exception):
    """Gives the cause and the fix, in words that follow the file's name."""
