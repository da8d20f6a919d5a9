package charset

// overrideRuns has, for each character set, the codes that the server maps differently from the base encoding.
// Each string has the characters of consecutive valid codes, starting at its key.
var overrideRuns = map[string]map[uint32]string{
	"armscii8": {0xA1: "❁§։)(»«—.՝,-՟…՜՛՞ԱաԲբԳգԴդԵեԶզԷէԸըԹթԺժԻիԼլԽխԾծԿկՀհՁձՂղՃճՄմՅյՆնՇշՈոՉչՊպՋջՌռՍսՎվՏտՐրՑցՒւՓփՔքՕօՖֆ’'"},
	"big5": {
		0xA145: "•", 0xA14E: "､", 0xA1C2: "‾", 0xA1E3: "∼", 0xA1F2: "♁☉", 0xA241: "／＼", 0xA244: "¥", 0xA246: "¢£",
		0xC6A1: "ヾゝゞ々" + joinRunes(0x3041, 0x3093) + joinRunes(0x30A1, 0x30F6) + "ДЕЁЖЗИЙКЛМ" +
			joinRunes(0x0423, 0x0435) + "ё" + joinRunes(0x0436, 0x044F) + "①②③④⑤⑥⑦⑧⑨⑩⑴⑵⑶⑷⑸⑹⑺⑻⑼⑽",
	},
	"cp866": {0xFC: "ⁿ²"},
	"cp932": {0xF040: joinRunes(0xE000, 0xE757)},
	"dec8":  {0xA8: "¤", 0xD7: "ŒØÙÚÛÜŸ", 0xF7: "œøùúûüÿ"},
	"eucjpms": {
		0xF5A1: joinRunes(0xE000, 0xE3AB), 0x8FA2C3: "￤",
		0x8FF3F3: "ⅰⅱⅲⅳⅴⅵⅶⅷⅸⅹⅠⅡⅢⅣⅤⅥⅦⅧⅨⅩ＇＂㈱№℡炻仼僴凬匇匤﨎咊坙﨏\ufa10增寬峵嵓﨑德悅愠敎昻晥\ufa12\uf929栁﨓﨔橫櫢淸淲瀨" +
			"\ufa15\ufa16甁皂皞\ufa17礰\ufa18\ufa19\ufa1a\ufa1b竧\ufa1c\ufa1d綠緖\ufa1e荢﨟薰\ufa20﨡蠇\ufa22" +
			"譿賴赶﨣﨤\ufa25郞\ufa26鄕﨧﨨閒\uf9dc﨩霻靍靑\ufa2a\ufa2b\ufa2c馞髙魲\ufa2d黑" + joinRunes(0xE3AC, 0xE757),
	},
	"gb18030": {
		0xA140: joinRunes(0xE4C6, 0xE525), 0xA240: joinRunes(0xE526, 0xE585), 0xA2AB: joinRunes(0xE766, 0xE76B),
		0xA2E4: "\ue76d", 0xA2EF: "\ue76e\ue76f", 0xA2FD: "\ue770\ue771" + joinRunes(0xE586, 0xE5E5),
		0xA440: joinRunes(0xE5E6, 0xE645), 0xA4F4: joinRunes(0xE772, 0xE77C) + joinRunes(0xE646, 0xE6A5),
		0xA5F7: joinRunes(0xE77D, 0xE784) + joinRunes(0xE6A6, 0xE705), 0xA6B9: joinRunes(0xE785, 0xE78C),
		0xA6D9: joinRunes(0xE78D, 0xE793), 0xA6EC: "\ue794\ue795", 0xA6F3: "\ue796",
		0xA6F6: joinRunes(0xE797, 0xE79F) + joinRunes(0xE706, 0xE765), 0xA7C2: joinRunes(0xE7A0, 0xE7AE),
		0xA7F2: joinRunes(0xE7AF, 0xE7BB), 0xA896: joinRunes(0xE7BC, 0xE7C6), 0xA8BC: "ḿ", 0xA8C1: joinRunes(0xE7C9, 0xE7CC),
		0xA8EA: joinRunes(0xE7CD, 0xE7E1), 0xA958: "\ue7e2", 0xA95B: "\ue7e3", 0xA95D: joinRunes(0xE7E4, 0xE7E6),
		0xA997: joinRunes(0xE7F4, 0xE800), 0xA9F0: joinRunes(0xE801, 0xE80F), 0xAAA1: joinRunes(0xE000, 0xE05D),
		0xABA1: joinRunes(0xE05E, 0xE0BB), 0xACA1: joinRunes(0xE0BC, 0xE119), 0xADA1: joinRunes(0xE11A, 0xE177),
		0xAEA1: joinRunes(0xE178, 0xE1D5), 0xAFA1: joinRunes(0xE1D6, 0xE233), 0xD7FA: joinRunes(0xE810, 0xE814),
		0xF8A1: joinRunes(0xE234, 0xE291), 0xF9A1: joinRunes(0xE292, 0xE2EF), 0xFAA1: joinRunes(0xE2F0, 0xE34D),
		0xFBA1: joinRunes(0xE34E, 0xE3AB), 0xFCA1: joinRunes(0xE3AC, 0xE409), 0xFDA1: joinRunes(0xE40A, 0xE467),
		0xFE51: joinRunes(0xE816, 0xE818), 0xFE59: "\ue81e", 0xFE61: "\ue826", 0xFE66: "\ue82b\ue82c",
		0xFE6C: "\ue831\ue832", 0xFE76: "\ue83b", 0xFE7E: "\ue843", 0xFE90: "\ue854\ue855",
		0xFEA0: "\ue864" + joinRunes(0xE468, 0xE4C5), 0x8135F437: "\ue7c7",
	},
	"gb2312":  {0xA1A4: "・", 0xA1AA: "―"},
	"geostd8": {0xC0: "აბგდევზჱთიკლმნჲოპჟრსტჳუფქღყშჩცძწჭხჴჯჰჵ", 0xFD: "№"},
	"greek":   {0xA1: "ʽʼ"},
	"hebrew":  {0xAF: "‾"},
	"hp8":     {0xA1: "ÀÂÈÊËÎÏ´ˋˆ¨˜ÙÛ₤¯Ýý°ÇçÑñ¡¿¤£¥§ƒ¢âêôûáéóúàèòùäëöüÅîØÆåíøæÄìÖÜÉïßÔÁÃãÐðÍÌÓÒÕõŠšÚŸÿÞþ·µ¶¾—¼½ªº«■»±"},
	"keybcs2": {0x80: "ČüéďäĎŤčěĚĹÍľĺÄÁÉžŽôöÓůÚýÖÜŠĽÝŘťáíóúňŇŮÔšřŕŔ"},
	"koi8u":   {0x95: "•", 0xAE: "╝", 0xBE: "╬"},
	"macce": {
		0x81: "ĀāÉĄÖÜáąČäčĆćéŹźĎíďĒēĖóėôöõúĚěü†°Ę", 0xAB: "ę¨≠ģĮįĪ≤≥īĶ∂∑łĻļĽľĹĺŅņŃ¬√ńŇ∆«»…\u00a0ňŐÕőŌ",
		0xD8: "ōŔŕŘ‹›řŖŗŠ‚„šŚśÁŤťÍŽžŪÓÔūŮÚůŰűŲųÝýķŻŁżĢ",
	},
	"sjis":   {0x815F: "\\〜‖", 0x817C: "−", 0x8191: "¢£", 0x81CA: "¬"},
	"swe7":   {0x40: "É", 0x5B: "ÄÖÅÜ_é", 0x7B: "äöåü"},
	"tis620": {0x80: joinRunes(0x0080, 0x0085), 0x91: joinRunes(0x0091, 0x0097)},
	"ujis": {
		0xA1C0: "\\〜‖", 0xA1DD: "−", 0xA1F1: "¢£", 0xA2CC: "¬", 0xF5A1: joinRunes(0xE000, 0xE3AB),
		0x8FA2B7: "~", 0x8FF5A1: joinRunes(0xE3AC, 0xE757),
	},
}

// joinRunes returns the code points from first to last, inclusive.
func joinRunes(first, last rune) string {
	var characters []rune
	for r := first; r <= last; r++ {
		characters = append(characters, r)
	}
	return string(characters)
}
