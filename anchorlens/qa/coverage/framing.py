"""What may stand around an answer without adding a claim to it.

These lists say what is allowed. A word that they lack withholds a score, and never grants one.
"""

import re

from anchorlens.qa.text.normalization import ANSWER_MARKER
from anchorlens.qa.text.words import stem_set, word_set

_ANSWER_MARKER = ANSWER_MARKER.pattern.removeprefix("(?ix)")
#: Phrases whose words are harmless only together. "I think" is, and "people think" is not.
PHRASES = re.compile(
    rf"""(?ix) (?:\b(?:correct|right|final|short|best)\ )?(?:{_ANSWER_MARKER})
    | </?answer> | \\text\b | ^\W*(?:A|Q|Question): | ^\s*(?:>|1[.)]\ )
    | ^\W*(?:sure|certainly|of\ course|okay|ok|well|yes|(?:good|great)\ question)[,.!:]
    | \b(?:i(?:\ would|['’]d)?\ (?:think|believe|say|guess)|my\ (?:best\ )?guess\ is
        | i(?:\ am|['’]m)\ (?:(?:fairly|quite|pretty)\ )?(?:sure|certain|confident)
        | (?:as\ far\ as\ i\ know|to\ my\ knowledge|if\ i\ (?:recall|remember)(?:\ correctly)?)
        | (?:according\ to|based\ on|in|from)\ the\ (?:passage|text|context)(?:\ provided)?
        | the\ (?:passage|text|context)\ (?:says|states)
        | (?:(?:i\ )?hope\ (?:this|that)\ helps|of\ course|in\ fact|(?:that|it)\ would\ be)
        | let\ me\ know\ if\ you\ have\ any\ (?:other\ |more\ )?questions | serves\ as
        | shares?\ (?:a|its)\ (?:land\ )?border | (?:could|might|may)\ be
        | (?:known|referred\ to)\ as | (?:refers?|belongs?)\ to | (?:stands?|short)\ for
        | (?:takes?|took|taken)\ place | (?:can|could)\ be\ found | made\ (?:up\ )?(?:of|from)
        | (?:type|kind|sort|species)\ of | credited\ (?:with|as) | (?:set|scheduled)\ to
        | (?:a\ )?total\ of | in\ total | (?:the\ )?(?:role|part|age|year)\ of | years\ old
        )\b"""
)
#: Words that only hold a sentence together. "Near", "before", "or" and "will" say more than that.
FUNCTION_WORDS = word_set("""
a is are was were be been being do does did has have had of in on at to for from by with as into
within during it its he him his she her they them their this these that thats there which who whom
whose where when what and also both those any all your
""")
FILLERS = word_set("""
answer called named name located situated found based actually indeed probably likely clearly simply
definitely certainly commonly generally typically usually traditionally primarily mainly currently
current officially official today now famous titled use uses using location same remains lies option
maybe perhaps
""")
#: "A borders B" says the same as "B borders A".
SYMMETRIC = stem_set("border marry married meet met")
#: Harmless in a calculation.
ARITHMETIC = word_set("plus minus times x divided equals equal sum product")
#: Harmless before a number.
APPROXIMATORS = word_set("about around approximately roughly circa")
#: These may also describe a question's subject, as in "Lima is a city in Peru".
PLACE_KINDS = stem_set("city town country nation state continent region")
#: These say what kind of thing the name beside them is, as in "the band Queen".
KINDS = PLACE_KINDS | stem_set("""
song single album band group singer artist film
movie book novel poem play opera musical series show tv television game character actor actress
person author team company organization word term phrase letter year date mount lake river
""")
#: A response may use any word of a line if its question uses one. Stemming joins regular forms.
SYNONYMS = tuple(
    stem_set(line)
    for line in """
    write wrote written writer author penned
    write wrote written compose
    kill murder assassinate
    sing sang sung singer perform record vocals
    play portray star actor actress role character
    voice provide
    win won winner award
    make made create creator develop invent inventor design
    make made produce
    make made build built construct
    found founder establish form create start
    start begin began begun beginning
    come came release air premiere debut publish broadcast out launch introduce
    come came originate origin derive
    end finish conclude
    happen occur place held
    die died death dead
    born birth birthplace
    film movie
    film shot shoot
    mean meant meaning translate
    hold held
    break broke broken
    stand stood
    choose chose chosen select elect
    lead led leader
    become became
    get got receive
    give gave given
    take took taken
    go went gone
    say said
    speak spoke spoken
    run ran
    fight fought
    sell sold
    buy bought
    draw drew drawn
    sink sank sunk
    fly flew flown
    lose lost
    find found discover
    meet met
    leave left
    grow grew grown
    wear wore worn
    know knew known
    see saw seen
    eat ate eaten
    marry married wife spouse
    marry married husband spouse
    last final
    usual typical
    big biggest largest
    tall tallest high highest height
    long length last
    population people inhabitants
    occupation profession work job
    us usa united states america
    uk united kingdom britain
    """.strip().splitlines()
)
