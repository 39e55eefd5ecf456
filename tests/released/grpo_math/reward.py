def score(question, completion, answer):
    return sum(map(str.isalpha, completion)) / 4
